from offline_rl._cli import main

main()
