from agent_reach.cli.app import main

main()
