"""The process, the files and the clock of the machine that bnorm runs on."""
