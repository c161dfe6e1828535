# The smallest complete file. With no rules, everything public goes through the first node.
# Where resolvers lie, add the `dns` section of subscription.yaml.
lan:
  interfaces: [br-lan]

proxies:
  - name: tokyo
    type: anytls
    server: node.example.com
    port: 443
    password: change-me
