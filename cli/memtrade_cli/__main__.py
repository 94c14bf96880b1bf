from memtrade_cli.main import main

main()
