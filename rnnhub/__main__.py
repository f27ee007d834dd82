from rnnhub.cli import main

main()
