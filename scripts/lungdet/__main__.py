from lungdet.cli import main

main()
