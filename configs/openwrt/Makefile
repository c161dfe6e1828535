# Builds the checkout that holds this file. In an OpenWrt tree or SDK with the packages feed:
#
#   ln -s /path/to/checkout/configs/openwrt package/anytls-gateway
#   make defconfig package/anytls-gateway/compile

include $(TOPDIR)/rules.mk

GATEWAY_CHECKOUT:=$(realpath $(CURDIR)/../..)

PKG_NAME:=anytls-gateway
PKG_VERSION:=$(shell sed -n 's/^version = "\(.*\)"/\1/p' $(GATEWAY_CHECKOUT)/Cargo.toml)
PKG_RELEASE:=1
PKG_LICENSE:=MIT OR Apache-2.0
PKG_LICENSE_FILES:=LICENSE-MIT LICENSE-APACHE
PKG_BUILD_DEPENDS:=rust/host
PKG_BUILD_PARALLEL:=1
PKG_FILE_DEPENDS:=$(addprefix $(GATEWAY_CHECKOUT)/,Cargo.lock anytls-common anytls-userspace)

MAKE_PATH:=anytls-userspace

include $(INCLUDE_DIR)/package.mk
include $(TOPDIR)/feeds/packages/lang/rust/rust-package.mk

# The feed overrides the release profile; these put the checkout's own choices back.
CARGO_PKG_VARS+=CARGO_PROFILE_RELEASE_OPT_LEVEL=s CARGO_PROFILE_RELEASE_PANIC=abort

# The embedded eBPF object is little-endian.
define Package/anytls-gateway
  SECTION:=net
  CATEGORY:=Network
  TITLE:=eBPF-assisted transparent AnyTLS proxy
  DEPENDS:=$(RUST_ARCH_DEPENDS) @!BIG_ENDIAN +kmod-veth +ca-bundle
endef

define Package/anytls-gateway/description
  Sends the LAN's TCP and UDP through AnyTLS servers, and leaves direct traffic in the kernel.
endef

define Package/anytls-gateway/conffiles
/etc/anytls-gateway/config.yaml
endef

define Build/Prepare
	$(INSTALL_DIR) $(PKG_BUILD_DIR)
	$(TAR) -C $(GATEWAY_CHECKOUT) --exclude=./target --exclude=./.git -cf - . | $(TAR) -C $(PKG_BUILD_DIR) -xf -
endef

define Package/anytls-gateway/install
	$(INSTALL_DIR) $(1)/usr/bin $(1)/etc/anytls-gateway $(1)/etc/init.d $(1)/lib/upgrade/keep.d
	$(INSTALL_DIR) $(1)/usr/libexec/rpcd $(1)/etc/uci-defaults
	$(INSTALL_BIN) ./anytls-gateway.rpcd $(1)/usr/libexec/rpcd/anytls-gateway
	$(INSTALL_BIN) ./anytls-gateway.defaults $(1)/etc/uci-defaults/anytls-gateway
	$(INSTALL_BIN) $(PKG_INSTALL_DIR)/bin/anytls-gateway $(1)/usr/bin/anytls-gateway
	$(INSTALL_CONF) ./config.yaml $(1)/etc/anytls-gateway/config.yaml
	$(INSTALL_BIN) ./anytls-gateway.init $(1)/etc/init.d/anytls-gateway
	$(INSTALL_DATA) ./anytls-gateway.keep $(1)/lib/upgrade/keep.d/anytls-gateway
endef

# apk does not stop the service for an upgrade, so the old program would keep running.
define Package/anytls-gateway/postinst
#!/bin/sh
if [ -z "$$IPKG_INSTROOT" ] && [ "$$PKG_UPGRADE" = 1 ] && /etc/init.d/anytls-gateway running; then
	/etc/init.d/anytls-gateway restart || true
fi
endef

# Once the program is gone, nothing could lift `on-failure: block`.
define Package/anytls-gateway/prerm
#!/bin/sh
if [ -z "$$IPKG_INSTROOT" ] && [ "$$PKG_UPGRADE" != 1 ]; then
	/etc/init.d/anytls-gateway stop
	/usr/bin/anytls-gateway cleanup || true
	rm -rf /etc/anytls-gateway/*.last-good /usr/share/anytls-gateway
fi
endef

$(eval $(call BuildPackage,anytls-gateway))
