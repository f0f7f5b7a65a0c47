from tokassets.commands.app import main

main()
