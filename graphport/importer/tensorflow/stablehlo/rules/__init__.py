"""How each StableHLO operation becomes IR, by family. `registry` says what a rule looks like."""
