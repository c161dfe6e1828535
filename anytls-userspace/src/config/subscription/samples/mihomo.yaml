# A file as people write them for mihomo, with `lan` added.
lan: {interfaces: [br-lan]}

mixed-port: 7890
redir-port: 7892
ipv6: true
mode: rule
log-level: warning
unified-delay: true
tcp-concurrent: true
find-process-mode: strict
global-client-fingerprint: chrome
geodata-mode: true
profile: {store-selected: true, store-fake-ip: true}
tun: {enable: true, stack: mixed, auto-route: true, dns-hijack: ["any:53"]}
dns:
  enable: true
  enhanced-mode: fake-ip
  fake-ip-range: 198.18.0.1/16
  nameserver: [203.0.113.53]

test: &test {type: url-test, url: "https://example.org/generate_204", interval: 300, lazy: true, max-failed-times: 3}

proxies:
  - {name: 直连, type: direct, udp: true}
  - {name: 🇺🇸 US ss, type: ss, server: us.example, port: 8388, cipher: aes-128-gcm, password: hunter2}
  - {name: 🇭🇰 香港 1, type: anytls, server: hk1.example, port: 443, password: hunter2, client-fingerprint: chrome, udp: true}
  - {name: 🇭🇰 香港 2, type: anytls, server: hk2.example, port: 443, password: hunter2, shadow-tls-opts: {version: 3}}

proxy-providers:
  home:
    type: inline
    health-check: {enable: true, url: "https://example.org/generate_204", interval: 600}
    override: {additional-prefix: "[home] ", udp: true}
    payload:
      - {name: JP, type: anytls, server: jp.example, port: 443, password: hunter2}
      - {name: vmess, type: vmess, server: jp.example, port: 443, uuid: hunter2}

proxy-groups:
  - {name: 节点选择, type: select, proxies: [自动, 香港, 美国, 直连], use: [home]}
  - {name: 自动, <<: *test, include-all: true, exclude-type: direct, tolerance: 50}
  - {name: 香港, <<: *test, include-all: true, filter: "(?=.*(港|(?i)hk))^((?!(台|日)).)*$"}
  - {name: 美国, <<: *test, include-all: true, filter: "(?i)美|us"}
  - {name: Video, type: select, proxies: [🇺🇸 US ss, DIRECT, 节点选择]}
  - {name: Games, type: fallback, proxies: [🇺🇸 US ss, DIRECT]}
  - {name: Ads, type: select, proxies: [REJECT, DIRECT], icon: "https://example.org/ads.png"}
  - {name: Local, type: select, proxies: [直连, 节点选择]}

rule-providers:
  cn: {type: http, behavior: domain, format: mrs, interval: 86400, url: "https://lists.example/geosite/cn.mrs"}

rules:
  - IP-ASN,64496,Local
  - RULE-SET,cn,Local
  - PROCESS-NAME,aria2c,直连
  - DOMAIN-SUFFIX,ads.example,Ads
  - DOMAIN-SUFFIX,video.example,Video
  - DOMAIN-SUFFIX,bank.example,🇺🇸 US ss
  - IP-CIDR,203.0.113.0/24,Local,no-resolve
  - MATCH,节点选择
