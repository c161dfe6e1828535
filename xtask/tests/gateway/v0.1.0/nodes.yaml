# Several nodes, with the settings that a node can have. See docs/configuration.md.
lan:
  interfaces: [br-lan, br-guest]

on-failure: direct   # or block: nothing meant for a node leaks while the daemon is down
log-level: info
udp-timeout: 300

# Set at the top level, these apply to every node that does not set its own.
idle-session-timeout: 60
max-sessions: 256

# Keys that start with "x-" are free for anchors.
x-provider: &provider
  type: anytls
  port: 443
  password: change-me
  alpn: [h2, http/1.1]

proxies:
  - <<: *provider
    name: tokyo
    server: tokyo.example.com
    min-idle-session: 8

  - <<: *provider
    name: osaka
    server: 203.0.113.7
    sni: osaka.example.com
    ip-version: ipv4
    interface-name: wanb   # dial over the second WAN
    routing-mark: 0x200

  # A server with a self-signed certificate, pinned by its SHA-256:
  #   openssl x509 -noout -fingerprint -sha256 -in server.crt
  - name: home
    type: anytls
    server: 2001:db8::7
    port: 8443
    password: change-me
    fingerprint: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
    udp: false

  - anytls://change-me@seoul.example.com:8443/?sni=seoul.example.com#seoul

rules:
  - IP-CIDR,198.51.100.0/24,DIRECT
  - IP-CIDR6,2001:db8:1::/48,osaka
  - MATCH,tokyo
