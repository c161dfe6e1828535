# Nodes from a provider, with one of your own as the last resort. See docs/nodes.md.

lan:
  interfaces: [br-lan]

dns:
  enable: true
  enhanced-mode: fake-ip    # the node looks proxied names up, so a lying resolver does no harm
  nameserver: [system]

proxies:
  - anytls://change-me@backup.example.com:443#backup

proxy-providers:
  provider:
    type: http
    url: https://provider.example.com/subscribe?token=change-me
    interval: 86400                 # seconds between downloads
    exclude-filter: (?i)expire|traffic|到期|剩余   # entries that are only announcements

proxy-groups:
  # `anytls-gateway nodes select Proxy NAME` picks another member.
  - name: Proxy
    type: select
    proxies: [Automatic, backup, DIRECT]
    use: [provider]

  # The first member that works.
  - name: Automatic
    type: fallback
    proxies: [Fastest, backup]

  # Without `url`, latency is that of a heartbeat, and no third party is contacted.
  - name: Fastest
    type: url-test
    use: [provider]
    tolerance: 50                   # milliseconds by which another must be faster

rules:
  - MATCH,Proxy
