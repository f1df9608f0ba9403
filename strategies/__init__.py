"""The server side of each method. conf/strategy names them and holds their defaults."""
