mixed-port: 7890
proxies:
  - {name: 🇯🇵 東京, type: anytls, server: tokyo.example, port: 8443, password: "p@ss", sni: cdn.example}
  - {name: trojan, type: trojan, server: other.example, port: 443, password: hunter2}
  # A comment between entries.
  - name: v6
    type: anytls
    server: 2001:db8::1
    port: 443
    password: 007
    sni: cdn.example
    alpn:
      - h2
      - http/1.1
    a-key-of-the-future: true
  - {name: reality, type: anytls, server: hidden.example, port: 443, password: hunter2, reality-opts: {public-key: x}}
  - {name: broken, type: anytls, server: broken.example, port: 99999, password: hunter2}
proxy-groups:
  - name: Proxy
    type: select
    proxies:
      - v6
rules:
  - MATCH,Proxy
