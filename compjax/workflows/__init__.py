"""The jobs that users ask for, each joining the layers below."""
