"""How a picture is made. Nothing here knows of Triton or of a server, so it runs in a test or a notebook. Private."""
