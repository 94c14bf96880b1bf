#!/bin/bash
# boot.sh IMAGE PACKAGES, in the guest. Boots the image under its own systemd, in PID, mount and
# cgroup namespaces, and ends when it has shut down. Its writes go to /run/machine/changes, and
# outlast a boot.
set -eu
machine=/run/machine cgroup=/sys/fs/cgroup/machine

if [ $$ != 1 ]; then
    if [ ! -d $machine ]; then
        mkdir -p $machine/{image,changes,work,root}
        modprobe --all loop ext4 crc32c_generic
        mount -t ext4 -o loop,ro "$1" $machine/image
        mount -t overlay -o "lowerdir=$machine/image,upperdir=$machine/changes" \
            -o workdir=$machine/work machine $machine/root
        mkdir -p $machine/root/{packages,scratch,usr/lib/modules}
        # Nobody logs in, and there is no network to take the time from.
        for unit in console-getty.service getty.target systemd-logind.service timers.target; do
            ln -s /dev/null "$machine/root/etc/systemd/system/$unit"
        done
    fi
    [ ! -d $cgroup ] || find $cgroup -depth -type d -delete
    mkdir $cgroup
    # shellcheck disable=SC2016
    exec unshare --pid --fork --mount sh -c \
        'echo 0 >"$0/cgroup.procs" && exec unshare --cgroup bash "$@"' $cgroup "$0" "$@"
fi

cd $machine/root
mount --rbind /dev dev
mount --bind "$2" packages
mount --rbind /scratch scratch
mount --rbind /usr/lib/modules usr/lib/modules
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
pivot_root . mnt
umount --lazy mnt
exec env -i container=lab /lib/systemd/systemd
