# Node number $1 of $2. Runs in fresh network, mount and UTS namespaces, in the folder that becomes its /var/lib.
set -eu
number=$1
address=10.77.0.$((10 + number))

hostname "node$number"
mount --bind . /var/lib
mount --bind log /var/log
mount -t tmpfs tmpfs /run
mount --make-rshared /
cd /var/lib/etc

ip link set lo up
ip link add eth0 type veth peer name "node$number" netns 1
nsenter --target 1 --net ip link set "node$number" master switch up
ip address add "$address/24" dev eth0
ip link set eth0 up
ip route add 10.96.0.0/16 dev eth0
for other in $(seq "$2"); do
    [ "$other" = "$number" ] || ip route add "10.244.$other.0/24" via "10.77.0.$((10 + other))"
done
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
echo $$ >/var/lib/pid

start() {
    "$@" >"/var/log/$1.log" 2>&1 &
}
sed -i "s/NUMBER/$number/" pods.conflist kubelet.yaml
start containerd --config containerd.toml
until kubectl --kubeconfig=kubeconfig get --raw=/readyz >/dev/null 2>&1; do sleep 0.5; done
start kubelet --kubeconfig=kubeconfig --config=kubelet.yaml --node-ip="$address"
start kube-proxy --config=kube-proxy.yaml
wait
