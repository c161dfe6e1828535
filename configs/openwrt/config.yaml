# The gateway does not start, and touches no traffic, until this file names a node.
# Add yours below, then run:
#
#   anytls-gateway doctor
#   service anytls-gateway start

lan:
  # Traffic that enters by these devices is proxied.
  interfaces: [br-lan]
  # Proxy a flow only if the firewall would forward it, so that its blocks and zones hold.
  firewall: obey
  # Proxy the router's own traffic too, and answer dnsmasq's queries to the outside.
  router: true

# Devices still ask dnsmasq, so its blocklists, overrides and local names stay in force.
dns:
  enable: true
  # Asked through the node, for proxied names.
  nameserver: [tcp://1.1.1.1, tcp://8.8.8.8]
  # The WAN's own servers, for names that rules send direct and for the nodes' names.
  direct-nameserver: [system]

# While the gateway is not running: direct (forward everything as usual) or block.
on-failure: direct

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
