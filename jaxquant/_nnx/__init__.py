"""How jq.nnx runs a module under lift."""
