"""The site side: the ClientApp, its NumPyClient, and the client side of each method."""

# The names by which an Instruction, and a site's policy, refer to the built-in client algorithms.
ALGORITHMS = {
    "plain": "fedmaf_flwr.federation.client_algorithm.ClientAlgorithm",
    "proximal": "clients.fedprox.FedProxClient",
    "corrected": "clients.scaffold.ScaffoldClient",
    "fedbn": "clients.fedbn.FedBNClient",
    "ditto": "clients.ditto.DittoClient",
    "moon": "clients.moon.MoonClient",
    "fedamp": "clients.fedamp.FedAMPClient",
}
