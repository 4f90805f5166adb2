from kvplug.cli import main

main()
