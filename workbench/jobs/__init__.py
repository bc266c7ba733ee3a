"""The jobs that users ask for. Each joins the layers below into a result."""
