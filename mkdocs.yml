site_name: Agent-Reach
strict: true

theme:
  name: material
  font: false  # the site loads nothing from elsewhere
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - tutorial.zh-CN.md
  - Add tools: [tools.md, dependencies.md, toolspec.md, mcp.md, oauth.md, openapi.md]
  - Connect: [gateway.md, protocol.md, importing.md, sessions.md, frameworks.md]
  - Route: [routing.md, hints.md, learning.md, quality.md, encoders.md]
  - Run calls: [guard.md, side-effects.md, policies.md, idempotency.md, execution.md, results.md, jobs.md, code-mode.md, hooks.md, webhooks.md]
  - Build an agent: [agent.md, conversations.md, testing.md, providers.md, recovery.md, caching.md, steps.md, plans.md, support-example.md]
  - Operate: [stats.md, console.md, http.md, oidc.md, mounting.md, tenants.md, forking.md, deployment.md]
  - Reference: [cli.md, configuration.md, api.md, benchmarks.md]
  - Contribute: [architecture.md, contributing.md]
