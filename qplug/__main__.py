from qplug.cli import main

main()
