"""OpenAI's images API and the web page. It reaches Triton only through the client, and decodes no picture."""
