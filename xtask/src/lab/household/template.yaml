# Written for mihomo on a desktop, as the public templates are: it trusts only domestic resolvers,
# and its lists are on a blocked site.
mixed-port: 7890
allow-lan: true
ipv6: true
unified-delay: true
tcp-concurrent: true
find-process-mode: strict
external-controller: 127.0.0.1:9090
profile: {store-selected: true, store-fake-ip: true}

geodata-mode: true
geox-url:
  geoip: https://files.example/releases/latest/geoip.dat
  geosite: https://files.example/releases/latest/geosite.dat

tun:
  enable: true
  stack: mixed
  auto-route: true
  dns-hijack: ["any:53"]

sniffer:
  enable: true
  sniff:
    HTTP: {ports: [80, 8080-8880], override-destination: true}
    TLS: {ports: [443, 8443]}
    QUIC: {ports: [443]}

dns:
  enable: true
  ipv6: true
  enhanced-mode: fake-ip
  fake-ip-range: 198.18.0.1/16
  fake-ip-filter: ["*", "+.lan", "+.local"]
  default-nameserver: [203.0.113.53]
  nameserver: ["https://dns.lab.example:8443/dns-query", "tls://203.0.113.53"]

proxy-providers:
  机场:
    type: http
    url: https://provider.example.com/subscribe?token=lab&flag=clash
    interval: 86400
    health-check: {enable: true, url: "https://www.blocked.example/generate_204", interval: 300}

proxies:
  - {name: 直连, type: direct, udp: true}

region: &region {type: url-test, include-all: true, exclude-type: direct, tolerance: 50}

proxy-groups:
  - {name: 🚀 代理, type: select, proxies: [♻️ 自动, 🇭🇰 香港, 🇯🇵 日本, 🇺🇸 美国, 直连]}
  - {name: 📺 视频, type: select, proxies: [🇯🇵 日本, 🚀 代理]}
  - {name: 🏠 国内, type: select, proxies: [直连, 🚀 代理]}
  - {name: 🐟 其他, type: select, proxies: [🚀 代理, 直连]}
  - {name: ♻️ 自动, <<: *region, filter: "^(?!.*(流量|到期)).*$"}
  - {name: 🇭🇰 香港, <<: *region, filter: "(?i)港|hk"}
  - {name: 🇯🇵 日本, <<: *region, filter: "(?i)日|jp"}
  - {name: 🇺🇸 美国, <<: *region, filter: "(?i)美|us"}

list-kinds:
  domain: &domain {type: http, interval: 86400, behavior: domain, format: mrs}
  ip: &ip {type: http, interval: 86400, behavior: ipcidr, format: mrs}

rule-providers:
  private-ip: {<<: *ip, url: "https://files.example/geoip/private-ip.mrs"}
  ads: {<<: *domain, url: "https://files.example/geosite/ads.mrs"}
  video: {<<: *domain, url: "https://files.example/geosite/video.mrs"}
  blocked: {<<: *domain, url: "https://files.example/geosite/blocked.mrs"}

rules:
  - RULE-SET,private-ip,直连,no-resolve
  - PROCESS-NAME,aria2c,直连
  - RULE-SET,ads,REJECT
  - RULE-SET,video,📺 视频
  - RULE-SET,blocked,🚀 代理
  - GEOSITE,cn,🏠 国内
  - GEOIP,CN,🏠 国内
  - MATCH,🐟 其他
