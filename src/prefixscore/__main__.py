from prefixscore._cli.app import main

main()
