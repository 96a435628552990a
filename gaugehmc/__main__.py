from gaugehmc.cli import main

main()
