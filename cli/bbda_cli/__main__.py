from bbda_cli.app import main

main()
