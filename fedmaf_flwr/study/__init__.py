"""Studies: grids of simulations over seeds, and the tables that compare them."""
