"""The five haemorrhage subtypes, in the order of the network's outputs."""

SUBTYPES = ("epidural", "subdural", "subarachnoid", "intraparenchymal", "intraventricular")
