from _bnorm_command import main

main()
