"""How jq.nnx runs a module under lift."""

# Whatever makes a quantized module imports this package, and so registers these.
from jaxquant._nnx import adapters as adapters
