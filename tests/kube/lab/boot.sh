# The lab's one node. Runs as the child of PID 1 in fresh namespaces, in the folder that becomes /var/lib.
set -eu
NODE=10.77.0.1

mount --bind . /var/lib
mount --bind log /var/log
mount -t tmpfs tmpfs /run
mount --bind etc/resolv.conf /etc/resolv.conf
cd /var/lib/etc
hostname lab

# The lab's own cgroup becomes the root of each hierarchy.
hierarchies=$(awk '$3 ~ /^cgroup/ { print $3, $2, $4 }' /proc/mounts)
echo "$hierarchies" | while read -r type folder options; do
    umount --lazy "$folder"
    [ "$type" = cgroup ] || options=rw
    mount -t "$type" -o "$options" "$type" "$folder"
done
if [ -e /sys/fs/cgroup/cgroup.subtree_control ]; then # version 2 allows no process in an inner node
    mkdir /sys/fs/cgroup/init
    for process in $(cat /sys/fs/cgroup/cgroup.procs); do
        echo "$process" >/sys/fs/cgroup/init/cgroup.procs || true
    done
    sed 's/[a-z_]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi

# The kubelet would rewrite these for the whole host. It is shown the values that it wants, and can write none.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

ip link set lo up
ip link add eth0 type veth peer name eth0-end
ip address add $NODE/24 dev eth0
ip link set eth0-end up
ip link set eth0 up
ip route add 10.96.0.0/16 dev eth0
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

start() {
    "$@" >"/var/log/$1.log" 2>&1 &
}
component="--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"

start containerd --config containerd.toml
start etcd --data-dir /run/etcd
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$NODE \
    --service-cluster-ip-range=10.96.0.0/16 --tls-cert-file=lab.crt --tls-private-key-file=lab.key \
    --client-ca-file=lab.crt --token-auth-file=tokens.csv --authorization-mode=Node,RBAC \
    --service-account-issuer=https://lab.invalid --service-account-key-file=lab.key \
    --service-account-signing-key-file=lab.key --kubelet-preferred-address-types=InternalIP \
    --kubelet-client-certificate=lab.crt --kubelet-client-key=lab.key
until kubectl --kubeconfig=kubeconfig get --raw=/readyz >/dev/null 2>&1; do sleep 1; done
start kube-controller-manager $component --service-account-private-key-file=lab.key --root-ca-file=lab.crt
start kube-scheduler $component
start kubelet --kubeconfig=kubeconfig --config=kubelet.yaml --node-ip=$NODE
start kube-proxy --config=kube-proxy.yaml
start coredns -conf Corefile
KUBECONFIG=kubeconfig start traefik --global.checknewversion=false --global.sendanonymoususage=false \
    --entrypoints.web.address=:80 --entrypoints.websecure.address=:443 --entrypoints.websecure.http.tls=true \
    --providers.kubernetesingress.ingressendpoint.ip=$NODE --providers.providersthrottleduration=100ms
kubectl --kubeconfig=kubeconfig apply -f cluster.yaml
wait
