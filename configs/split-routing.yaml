# A household in China: local sites go direct, ads are blocked, the TV is left alone, and the rest
# goes through a node. See docs/routing.md.
lan:
  interfaces: [br-lan, br-guest]

proxies:
  - anytls://change-me@tokyo.example.com#tokyo
  - anytls://change-me@seattle.example.com#seattle

proxy-groups:
  - {name: abroad, type: fallback, proxies: [tokyo, seattle]}

# The kernel applies domain rules by the answers that it sees. See docs/dns.md.
dns:
  enable: true
  intercept-router: true                      # also answer in dnsmasq's place
  nameserver: ['https://1.1.1.1/dns-query']   # proxied names, asked through their proxy
  direct-nameserver: [223.5.5.5]
  default-nameserver: [223.5.5.5]

# Where OpenWrt's v2ray-geosite and v2ray-geoip packages put them. If they are not there, the
# categories in use are downloaded.
geodata:
  geosite: /usr/share/v2ray/geosite.dat
  geoip: /usr/share/v2ray/geoip.dat

rule-providers:
  # Fetched daily. Until the first download, it matches nothing.
  trackers:
    type: http
    behavior: domain
    url: https://lists.example.com/trackers.txt
    interval: 86400
  work:
    type: inline
    behavior: classical
    payload:
      - DOMAIN-SUFFIX,corp.example.com
      - IP-CIDR,203.0.113.0/24,no-resolve

# The first rule that matches decides.
rules:
  - SRC-MAC,00:00:5e:00:53:01,DIRECT   # the TV
  - IN-NAME,br-guest,DIRECT            # guests never use the nodes

  - GEOSITE,category-ads-all,REJECT
  - RULE-SET,trackers,REJECT

  - RULE-SET,work,seattle
  - DST-PORT,123,DIRECT                # clocks must be set without a node

  # QUIC is slow inside a TCP tunnel. Refused, browsers fall back to TCP at once.
  - AND,((NETWORK,udp),(DST-PORT,443),(GEOSITE,geolocation-!cn)),REJECT

  - GEOSITE,apple@cn,DIRECT
  - GEOSITE,geolocation-!cn,abroad
  - GEOSITE,cn,DIRECT
  - GEOIP,CN,DIRECT
  - MATCH,abroad
