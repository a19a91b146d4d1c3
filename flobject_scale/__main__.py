from flobject_scale.cli import main

main()
