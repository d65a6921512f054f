from sidstream.cli import main

main()
