"""From the whole program of a mesh to the program that each of its ranks runs."""
