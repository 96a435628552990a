"""The processes of an MPI job, and arrays and files that they share. Knows no physics."""
