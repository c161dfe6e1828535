# The smallest complete file. With no rules, everything public goes through the first node.
lan:
  interfaces: [br-lan]

proxies:
  - name: tokyo
    type: anytls
    server: node.example.com
    port: 443
    password: change-me
