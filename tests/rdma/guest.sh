#!/usr/bin/env bash
# guest.sh FOLDER COMMAND...
#
# Runs COMMAND in an emulated Linux that has two soft-RoCE cards, and exits with its status. The
# guest sees this machine's files and cannot change them, and it has no network but its own.
# It needs Debian on x86-64, and no KVM. What it downloads is unpacked in FOLDER, not installed.
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1")
shift
here=$(dirname "$(realpath "$0")")
files=$folder/files

unpack_packages() {
  local apt=(-qq -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder/cache")
  local tools=(qemu-system-x86 qemu-system-data seabios busybox-static iproute2 libibverbs1 ibverbs-providers)
  mkdir -p "$folder"/{lists/partial,cache,debs} "$files"/usr/{bin,sbin,lib}
  cd "$folder/debs"
  apt-get "${apt[@]}" update
  {
    printf '%s\n' "${tools[@]}"
    apt-cache "${apt[@]}" depends linux-image-amd64 | grep -om1 'linux-image-[0-9].*'
    apt-get "${apt[@]}" --simulate --no-install-recommends install "${tools[@]}" | sed -n 's/^Inst \([^ ]*\).*/\1/p'
  } | sort -u | xargs apt-get "${apt[@]}" download
  for name in bin sbin lib; do ln -sfn "usr/$name" "$files/$name"; done
  for package in ./*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$files"
  done
  "$files/usr/bin/busybox" depmod -b "$files" "$(ls "$files/lib/modules")"
}

# The boot image holds what it takes to mount this machine's root, and to go on from there.
make_boot_image() {
  local modules boot=$folder/boot
  modules=lib/modules/$(ls "$files/lib/modules")
  rm -rf "$boot"
  mkdir -p "$boot/$modules"
  cp "$files/usr/bin/busybox" "$boot"
  cd "$files/$modules"
  grep -E '/(virtio_pci|9pnet_virtio|9p|overlay)\.ko:' modules.dep | tr -s ': ' '\n' | sort -u |
    xargs cp --parents -t "$boot/$modules" modules.dep
  cat >"$boot/init" <<END
#!/busybox sh
mkdir -p /proc /host /changes /new
/busybox mount -t proc proc /proc
modprobe -a virtio_pci 9pnet_virtio 9p overlay
mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work /packages
mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose packages /packages
mount -t overlay -o lowerdir=/packages:/host,upperdir=/changes/upper,workdir=/changes/work root /new
cp /command /new/command
exec switch_root /new /bin/bash "$here/boot.sh"
END
  chmod +x "$boot/init"
  printf 'cd %q\nexec %s\n' "$1" "$(printf '%q ' "${@:2}")" >"$boot/command"
  cd "$boot"
  find . | ./busybox cpio -o -H newc 2>/dev/null >"$folder/initrd"
}

if [ ! -e "$folder/unpacked" ]; then
  (unpack_packages) >&2
  touch "$folder/unpacked"
fi
(make_boot_image "$PWD" "$@")

share() { echo "local,path=$2,mount_tag=$1,security_model=none,readonly=on,multidevs=remap"; }
LD_LIBRARY_PATH=$files/usr/lib/x86_64-linux-gnu timeout --foreground 3600 "$files/usr/bin/qemu-system-x86_64" \
  -accel tcg -cpu max,la57=off,erms=off,mpx=off,pku=off,smap=off -smp 2 -m 3072 \
  -nodefaults -nic none -display none -no-reboot -L "$files/usr/share/qemu" -L "$files/usr/share/seabios" \
  -virtfs "$(share host /)" -virtfs "$(share packages "$files")" \
  -kernel "$files"/boot/vmlinuz-* -initrd "$folder/initrd" -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
  -serial "file:$folder/kernel.log" -serial stdio </dev/null | tee "$folder/output.log"
status=$(sed -n 's/^the command ended with \([0-9]*\).*/\1/p' "$folder/output.log")
[ -n "$status" ] || echo "the guest died: see $folder/kernel.log" >&2
exit "${status:-1}"
