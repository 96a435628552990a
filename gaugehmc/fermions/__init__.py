"""Wilson fermions: the Dirac operator, its solvers, pseudofermion actions and measurements."""
