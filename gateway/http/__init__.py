"""What every route needs from HTTP: limits on connections and bodies, parsing, disconnects and proxies."""
