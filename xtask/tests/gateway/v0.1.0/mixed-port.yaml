# A SOCKS5 and HTTP proxy on 127.0.0.1:7890. With no `lan` section it needs no root:
#
#   anytls-gateway run -c mixed-port.yaml
#   curl -x socks5h://127.0.0.1:7890 https://example.org/

mixed-port: 7890

# For other devices too:
# allow-lan: true
# authentication: ["user:change-me"]

proxies:
  - anytls://change-me@node.example.com:443#home
