# Source this. It unpacks Debian's libibverbs, which Mooncake links even for TCP, unless the system
# has it. Nothing is installed, so it needs no root.
if ! /sbin/ldconfig -p | grep 'libibverbs\.so\.1 ' >/dev/null; then
  verbs=$PWD/build/tools/verbs
  if [ ! -e "$verbs/lib" ]; then
    rm -rf "$verbs"
    mkdir -p "$verbs"/{lists/partial,cache}
    (
      cd "$verbs"
      apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache")
      "${apt[@]}" update
      "${apt[@]}" download libibverbs1 libnl-3-200 libnl-route-3-200
      for package in ./*.deb; do dpkg-deb -x "$package" files; done
      mkdir all
      find files -name '*.so.*' -exec cp -P -t all {} +
      mv all lib
    )
  fi
  export LD_LIBRARY_PATH=$verbs/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
