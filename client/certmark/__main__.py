from certmark.cli.main import main

main()
