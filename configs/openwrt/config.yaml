# The gateway does not start, and touches no traffic, until this file names a node.
# Add yours below, then run:
#
#   anytls-gateway doctor
#   service anytls-gateway start

lan:
  # Traffic that enters by these devices is proxied.
  interfaces: [br-lan]

# While the gateway is not running: direct (forward everything as usual) or block.
on-failure: direct

# Proxied names are looked up by the node, so a resolver that lies does no harm. Local names still
# go to dnsmasq, and so does everything while the gateway is not running.
dns:
  enable: true
  enhanced-mode: fake-ip
  nameserver: [system]

proxies:
  # Paste your provider's link:
  # - anytls://PASSWORD@node.example.com:443/?sni=node.example.com#tokyo
  #
  # Or spell the node out:
  # - name: osaka
  #   type: anytls
  #   server: other.example.com
  #   port: 443
  #   password: PASSWORD

# With no rules, everything bound for a public address goes through the first node.
