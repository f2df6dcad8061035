from corpusmill._cli.main import main

main()
