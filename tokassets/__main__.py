from tokassets.cli.app import main

main()
