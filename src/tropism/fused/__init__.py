"""The built-in networks run by kernels. Each class mirrors a module and shares its weights and gradients."""
