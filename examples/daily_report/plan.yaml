goal: Publish the daily report
variables:
  site: http://127.0.0.1:8000/
steps:
  - action: Fetch today's pages
    tool: fetch_pages
    arguments:
      site: "{{site}}"
    save_as: pages
  - action: Extract the articles
    tool: extract_articles
    arguments:
      pages: "{{pages}}"
    save_as: articles
  - action: Summarise them
    tool: summarise
    arguments:
      articles: "{{articles}}"
    save_as: summary
  - action: Publish the report
    tool: publish_report
    arguments:
      title: "Daily report: {{summary.count}} stories"
      body: "{{summary.markdown}}"
