#!/bin/sh
# Installs Tuneloft for one user, without sudo. See docs/install.md, or run with --help.
# Nothing runs before the last line, so a download that was cut off does nothing.
set -eu

# scripts/release fills in these two.
RELEASE_SOURCE=''
RELEASE_SHA256=''
UV_VERSION=0.13.15
PYTORCH_INDEXES=https://download.pytorch.org/whl
AMD_INDEXES=https://repo.amd.com/rocm/whl
LAUNCHER_MARK="# Written by Tuneloft's installer."
EXTRAS='wandb tensorboard vllm'
# Tests point this at the /sys, /dev and /opt of another machine.
SYSROOT=${TUNELOFT_SYSROOT:-}

USAGE='Usage: install.sh [OPTIONS] [SOURCE]

Installs or updates Tuneloft, then opens it. SOURCE is a git URL, a wheel (path or URL)
or a folder. In a clone it is the clone.

  --no-launch              do not open the studio afterwards
  --dry-run                print the choices for this machine and change nothing
  --device nvidia|amd|cpu  install for this kind of device (default: the best one found)
  --torch-index URL        take torch from this index, such as a mirror
  --with NAMES             add extras, which updates keep: any of wandb,tensorboard,vllm
  --uninstall              remove the program and keep your datasets, runs and models
  --develop                make .venv in the clone, editable and with the test tools'

say() { printf '%s\n' "$*"; }
warn() { printf 'Warning: %s\n' "$*" >&2; }
fail() { printf 'Error: %s\n' "$*" >&2 && exit 1; }
refuse() { printf 'Error: %s\n' "$*" >&2 && exit 2; }
has() { command -v "$1" >/dev/null 2>&1; }
quoted() { printf "'%s'" "$(printf '%s' "$1" | sed "s/'/'\\\\''/g")"; }

download() {
    if has curl; then curl -fsSL --connect-timeout 10 -o "$2" "$1"; else wget -q -T 10 -t 1 -O "$2" "$1"; fi
}

read_options() {
    source='' device='' own_index='' launch=yes action=install develop='' dry_run='' checksum='' asked=''
    while [ $# -gt 0 ]; do
        case $1 in
            --no-launch) launch='' ;;
            --dry-run) dry_run=yes ;;
            --uninstall) action=uninstall ;;
            --develop) develop=yes ;;
            --device | --torch-index | --with)
                [ $# -gt 1 ] || refuse "$1 needs a value. See --help."
                case $1 in --device) device=$2 ;; --with) asked=$asked,$2 ;; *) own_index=${2%/} ;; esac
                shift
                ;;
            -h | --help) say "$USAGE" && exit ;;
            -*) refuse "There is no option $1. See --help." ;;
            *) if [ -z "$source" ]; then source=$1; else refuse "Give one source, not $source and $1."; fi ;;
        esac
        shift
    done
    case $device in '' | nvidia | amd | cpu) ;; *) refuse "--device is nvidia, amd or cpu, not $device." ;; esac
    unknown=$(say "$asked" | awk -F '[, ]' -v known=" $EXTRAS " \
        '{ for (i = 1; i <= NF; i++) if ($i != "" && !index(known, " " $i " ")) { print $i; exit } }')
    [ -z "$unknown" ] || refuse "There is no extra $unknown. --with takes any of: $EXTRAS."
}

check_system() {
    case $(uname -s) in
        Linux) ;;
        Darwin) fail "Tuneloft does not train on a Mac, where Unsloth uses another engine (MLX). A Mac works as the
browser: install on a Linux machine, start \`tuneloft\` there, and forward the port it prints with ssh -L." ;;
        MINGW* | MSYS* | CYGWIN*) fail "On Windows, Tuneloft runs inside WSL2, on an NVIDIA card or the CPU. Run
\`wsl --install\` in PowerShell, open the Ubuntu terminal, and run this installer there." ;;
        *) fail "Tuneloft needs Linux, and this is $(uname -s)." ;;
    esac
}

choose_source() {
    if [ -z "$source" ] && [ -n "$RELEASE_SOURCE" ]; then
        source=$RELEASE_SOURCE checksum=$RELEASE_SHA256
    elif [ -z "$source" ] && [ -f "$0" ] && [ -f "$(dirname "$0")/constraints.txt" ]; then
        source=$(dirname "$0")
    fi
    case $source in
        '') refuse "Say what to install: a git URL, a wheel or a folder, as in \`... | sh -s -- SOURCE\`." ;;
        git+* | *://*.whl) ;;
        *://*) source=git+$source ;;
        *)
            if [ -f "$source/constraints.txt" ]; then
                source=$(CDPATH='' cd -- "$source" && pwd)
            elif [ -f "$source" ] && [ "${source%.whl}" != "$source" ]; then
                case $source in /*) ;; *) source=$PWD/$source ;; esac
            elif [ ! -e "$source" ] && [ "${source#*@*:}" != "$source" ]; then
                source=git+ssh://${source%%:*}/${source#*:}
            else
                refuse "$source is not a git URL, a wheel or a folder that holds Tuneloft."
            fi
            ;;
    esac
    [ -z "$develop" ] || [ -d "$source" ] || refuse "--develop works in a clone only."
}

has_pci_gpu() {
    for slot in "$SYSROOT"/sys/bus/pci/devices/*; do
        grep -qsx "$1" "$slot/vendor" && grep -qsE '^0x(03|12)' "$slot/class" && return
    done
    return 1
}

choose_nvidia() {
    # WSL2 keeps the tool outside the PATH of some shells.
    cards=$(PATH=$PATH:$SYSROOT/usr/lib/wsl/lib nvidia-smi --query-gpu=driver_version,compute_cap \
        --format=csv,noheader 2>/dev/null) || cards=$(cat "$SYSROOT/sys/module/nvidia/version" 2>/dev/null) || {
        ! has_pci_gpu 0x10de || warn "There is an NVIDIA card, but its driver is not running. Install NVIDIA's
driver (on Ubuntu: sudo ubuntu-drivers install), restart, and run this installer again."
        return 1
    }
    driver=${cards%%.*}
    capabilities=$(say "$cards" | sed -n 's/.*, \([0-9]*\)\.\([0-9]\)$/\1\2/p' | sort -n)
    oldest=$(say "$capabilities" | head -n 1) newest=$(say "$capabilities" | tail -n 1)
    if [ "$driver" -lt 525 ]; then
        warn "NVIDIA driver $driver is too old for torch. Update it to 580 or newer, and run this installer again."
        return 1
    elif [ "${newest:-75}" -ge 100 ] && [ "$driver" -lt 580 ]; then
        index=$PYTORCH_INDEXES/cu128
    elif [ "${newest:-75}" -lt 100 ] && { [ "$driver" -lt 580 ] || [ "${oldest:-75}" -lt 75 ]; }; then
        index=$PYTORCH_INDEXES/cu126
    else
        index=$PYTORCH_INDEXES/cu130
    fi
    device=nvidia hardware="NVIDIA, driver $driver"
}

# One line for each card, in ROCm's order: "0 gfx1151". Unlike rocminfo, these files ignore overrides.
amd_cards() {
    node=0
    while [ -d "$SYSROOT/sys/class/kfd/kfd/topology/nodes/$node" ]; do
        cat "$SYSROOT/sys/class/kfd/kfd/topology/nodes/$node/properties" 2>/dev/null || true
        node=$((node + 1))
    done | awk '$1 == "gfx_target_version" { v = $2 }
        $1 == "vendor_id" && $2 == 4098 && v { printf "%d gfx%d%d%x\n", n++, v / 10000, v / 100 % 100, v % 100 }'
}

# Keeps the lines that a mask of numbers, such as "2,0", names. A mask of UUIDs is left to the runtime.
masked() {
    awk -v mask="$1" '{ line[NR - 1] = $0 } mask ~ /GPU|all/ { print }
        END { n = split(mask, want, ","); for (i = 1; i <= n && want[i] in line; i++) print line[want[i]] }'
}

# As a number: 604 for 6.4. Empty without ROCm, which is fine: torch brings its own.
rocm_version() {
    { cat "$SYSROOT${ROCM_PATH:-/opt/rocm}/.info/version" || amd-smi version | sed -n 's/.*ROCm version: //p'; } \
        2>/dev/null | awk -F. '/^[0-9]/ { print $1 * 100 + $2; exit }'
}

choose_amd() {
    if [ -z "$(amd_cards)" ]; then
        ! has_pci_gpu 0x1002 || warn "There is an AMD card, but ROCm cannot see it. Load the amdgpu driver
(sudo modprobe amdgpu), or start the container with --device /dev/kfd --device /dev/dri. Then run this again."
        return 1
    fi
    cards=$(amd_cards | masked "${ROCR_VISIBLE_DEVICES-all}" | masked "${HIP_VISIBLE_DEVICES-${CUDA_VISIBLE_DEVICES-all}}")
    [ -n "$cards" ] || { warn "The *_VISIBLE_DEVICES variables hide every AMD card." && return 1; }
    # A card of its own comes before the graphics inside the processor.
    arch=$({ say "$cards" | grep -vE 'gfx(90[2c]|103[3567]|1103|115.)$' || say "$cards"; } | awk 'NR == 1 { print $2 }')
    rocm=$(rocm_version)
    # No build for a ROCm older than 7.1 has this torch.
    if [ "${rocm:-702}" -lt 702 ]; then general=$PYTORCH_INDEXES/rocm7.1; else general=$PYTORCH_INDEXES/rocm7.2; fi
    case $arch in
        gfx90a | gfx942 | gfx950 | gfx1030 | gfx110[012]) index=$general ;;
        gfx115[01]) index=$AMD_INDEXES/$arch spare_index=$general ;;
        gfx1152) index=$AMD_INDEXES/$arch ;;
        gfx120[01]) index=$AMD_INDEXES/gfx120X-all spare_index=$general ;;
        gfx1103) index=$AMD_INDEXES/gfx110X-all ;;
        gfx103[12456]) index=$AMD_INDEXES/gfx103X-all spare_index=$general ;;
        *)
            warn "No build of torch trains correctly on this AMD GPU ($arch). Radeon RX 6000 or newer, Ryzen AI,
and Instinct MI200 or newer have one."
            return 1
            ;;
    esac
    device=amd hardware="AMD $arch${rocm:+, ROCm $((rocm / 100)).$((rocm % 100))}"
    ! amd_cards | grep -qv " $arch\$" || only_cards=$(amd_cards | sed -n "s/ $arch\$//p" | paste -sd, -)
    check_amd_driver
}

check_amd_driver() {
    [ "${rocm:-604}" -ge 604 ] || warn "ROCm $((rocm / 100)).$((rocm % 100)) is older than 6.4, the oldest supported,
and its driver may not run this torch. Update to ROCm 7.2 with AMD's amdgpu-install, then restart."
    if [ ! -e "$SYSROOT/dev/kfd" ]; then
        warn "/dev/kfd is missing, so nothing can use the GPU. In a container, add --device /dev/kfd --device /dev/dri."
    elif [ ! -r "$SYSROOT/dev/kfd" ] || [ ! -w "$SYSROOT/dev/kfd" ]; then
        warn "You may not open /dev/kfd, so nothing you start can use the GPU.
Run \`sudo usermod -aG render,video \$USER\`, then log out and in again."
    fi
    [ -z "${HSA_OVERRIDE_GFX_VERSION:-}" ] || warn "HSA_OVERRIDE_GFX_VERSION is set, which makes the card pass for
another and can hang it. Remove it from your shell's profile: the installer sets it where it is needed."
}

# Sets device, hardware, index, spare_index, and what goes into the launcher's settings.
choose_torch() {
    index='' spare_index='' only_cards='' gfx_override='' force_cpu=''
    case $device in
        nvidia | amd)
            hardware="$device cards, of which there is none here"
            "choose_$device" || [ -n "$own_index" ] ||
                refuse "No usable $device card was found. To install for another machine, add --torch-index URL."
            ;;
        '') choose_nvidia || choose_amd || device=cpu ;;
    esac
    if [ "$device" = cpu ]; then
        # Without the switch, Unsloth refuses to start beside a GPU that it cannot drive.
        hardware="the CPU" index=$PYTORCH_INDEXES/cpu force_cpu=yes
        [ ! -e "$SYSROOT/dev/dxg" ] || say "In WSL2, Tuneloft can use NVIDIA cards only. An AMD card needs Linux itself."
    elif [ "$device" = nvidia ] && [ -n "$(amd_cards)" ]; then
        say "There is an AMD GPU too. One torch drives one maker's cards: --device amd chooses that one."
    fi
    [ -z "$own_index" ] || index=$own_index spare_index=''
}

has_this_torch() { grep -qsxF -e "$index" "$environment/torch-index"; }
reachable() { download "$1/torch/" /dev/null 2>/dev/null; }

# An empty index stands for the user's default one, whose torch is built for CUDA 13.
settle_index() {
    # An update during an outage keeps the torch that is there.
    if has_this_torch || reachable "$index"; then
        return
    elif [ -n "$own_index" ]; then
        refuse "$index cannot be reached, or has no torch. Check --torch-index."
    elif [ -n "$spare_index" ] && reachable "$spare_index"; then
        warn "$index cannot be reached, so torch comes from $spare_index,
which is less well tested on $arch. Run this installer again when AMD's index is back."
        index=$spare_index
        # That build lacks these chips, which run gfx1030's code.
        case $arch in gfx103?) gfx_override=10.3.0 ;; esac
    elif [ "$device" = amd ]; then
        fail "$index cannot be reached, and your default package index has no torch for AMD.
Try again later, name a mirror with --torch-index URL, or install with --device cpu."
    else
        warn "$index cannot be reached, so torch comes from your default package index."
        case $index in
            */cpu) warn "That build includes CUDA: a larger download, which runs on the CPU all the same." ;;
            */cu12?)
                warn "That build cannot drive this card or driver, so training will use the CPU.
To use the card, run this installer again when the index is back, or name a mirror with --torch-index URL."
                force_cpu=yes
                ;;
        esac
        index=''
    fi
}

# Sets extras to those asked for now or before, with commas.
choose_extras() {
    extras='' kept=$(cat "$environment/extras" 2>/dev/null || true)
    for extra in $EXTRAS; do
        say "$asked,$kept" | grep -qw "$extra" || continue
        # Any other torch would be paired with vLLM's CUDA 13 libraries.
        if [ "$extra" = vllm ] && { [ "$device" != nvidia ] || say "$index" | grep -qE '/cu12.$'; }; then
            ! say "$asked" | grep -qw vllm || refuse "vLLM needs an NVIDIA card with driver 580 or newer, and this \
installs for $hardware. Leave it out: GRPO has a sampler of its own."
            warn "vLLM is no longer kept, since it cannot run on $hardware."
        else
            extras=${extras:+$extras,}$extra
        fi
    done
}

# A job imports as it goes, and a studio may start one at any moment.
refuse_while_running() {
    # shellcheck disable=SC2062 # The pattern is piped in, or grep would find itself.
    running=$(say "$app/environment/bin/python" | grep -lsaF -f - /proc/[0-9]*/cmdline |
        sed 's/[^0-9]//g' | paste -sd' ' -)
    [ -z "$running" ] || fail "Tuneloft is running (process $running), and would break if its files changed.
Stop its jobs or let them finish, quit the studio, and run this again. A stopped run can be resumed."
}

# Shell lines that the launcher runs first.
settings() {
    [ -z "$force_cpu" ] || say 'export UNSLOTH_FORCE_CPU=1'
    [ -z "$gfx_override" ] || say "export HSA_OVERRIDE_GFX_VERSION=$gfx_override"
    # Cards of another architecture are hidden, unless the user or a scheduler has chosen.
    [ -z "$only_cards" ] || say "env | grep -qE '^(ROCR|HIP|CUDA)_VISIBLE_DEVICES=' || export ROCR_VISIBLE_DEVICES=$only_cards"
}

find_uv() {
    for uv in uv "$app/uv/bin/uv"; do
        # An older uv cannot leave packages out.
        "$uv" pip install --help 2>/dev/null | grep -q -e --excludes && return
    done
    say "Fetching uv, which installs Python packages, into $app/uv"
    download "https://astral.sh/uv/$UV_VERSION/install.sh" "$work/uv.sh" 2>/dev/null &&
        UV_UNMANAGED_INSTALL=$app/uv/bin sh "$work/uv.sh" --quiet && return
    warn "uv's own site cannot be reached, so uv comes from your Python package index."
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --upgrade --no-user --target "$app/uv" "uv==$UV_VERSION" ||
        fail "uv could not be fetched. Check the network, or install uv or pip (python3-pip), and run this again."
}

# uv does not read pip's settings, which is where most people have named their mirror.
adopt_pip_index() {
    [ -z "${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-}" ] && [ ! -f "${XDG_CONFIG_HOME:-$HOME/.config}/uv/uv.toml" ] || return 0
    mirror=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null || true)}
    [ -z "$mirror" ] || export UV_DEFAULT_INDEX="$mirror"
}

# Triton compiles against Python's headers. uv's own Python has them; a distribution's may not.
find_python() {
    python=$("$uv" python find --system --no-project '>=3.11,<3.13' 2>/dev/null) &&
        [ -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] && return
    export UV_PYTHON_INSTALL_DIR="$app/python"
    "$uv" python install --no-bin 3.12 && python=$("$uv" python find --system --managed-python 3.12) && return
    [ -n "$python" ] || fail "Python 3.12 could not be downloaded. Install Python 3.11 or 3.12, and run this again."
    warn "Python 3.12 could not be downloaded, so $python is used. A GPU needs its headers (python3-dev)."
}

# Sets package to what uv installs, and constraints to the versions that it was tested with.
fetch_package() {
    package=$source
    case $source in
        git+*) has git || fail "Installing from a git URL needs git. Install it, or give a wheel." ;;
        *://*)
            package=$work/${source##*/}
            download "$source" "$package" || fail "$source could not be downloaded. Check the address and the network."
            [ -z "$checksum" ] || [ "$(sha256sum <"$package")" = "$checksum  -" ] ||
                fail "$source is not the file that was released: its checksum differs. Download the installer again."
            ;;
        *.whl) ;;
        *)
            # By way of a source archive, so that nothing stale in the folder's build/ gets in.
            "$uv" build --quiet --python "$python" --out-dir "$work/dist" "$source"
            package=$(find "$work/dist" -name '*.whl')
            ;;
    esac
    "$uv" pip install --quiet --python "$python" --no-deps --reinstall-package tuneloft --target unpacked "$package" ||
        fail "$source could not be read. uv's message is above."
    cp unpacked/share/tuneloft/constraints.txt . 2>/dev/null || refuse "$source is not Tuneloft."
}

install_packages() {
    # Two builds of torch share files, so another build gets a clean environment.
    { has_this_torch && "$environment/bin/python" -c '' 2>/dev/null; } ||
        "$uv" venv --quiet --clear --python "$python" "$environment"
    python=$environment/bin/python
    say "$extras" >"$environment/extras"
    # A line such as "# vllm: numpy==2.3.5" replaces that package's own, when the extra is installed.
    awk -F == -v extras=",$extras," '{ split($1, word, /:? /) } !/^#/ { pin[$1] = $2 }
        /^# [a-z]+: .*==/ && index(extras, "," word[2] ",") { moved[word[3]] = $2 }
        END { for (name in moved) pin[name] = moved[name]; for (name in pin) print name "==" pin[name] }' \
        constraints.txt >pins.txt
    say "Installing torch. The first time, this downloads several GB."
    grep -E '^torch(vision)?==' constraints.txt >torch.txt
    "$uv" pip install --python "$python" ${index:+--index "$index"} --requirements torch.txt ||
        fail "torch could not be installed. uv's message is above. Running this again continues from here."
    say "$index" >"$environment/torch-index"
    # Unsloth asks for all of these. The default index has CUDA builds, and an xformers that cannot load.
    printf '%s\n' torch torchvision xformers >excludes.txt
    [ "$device" != amd ] || say triton >>excludes.txt
    # What torch brought along moves to the tested versions, which torch's own index may lack.
    "$uv" pip freeze --quiet --python "$python" |
        awk -F == '!pins { have[$1] } pins && $1 in have' - pins=1 pins.txt >present.txt
    say "Installing Tuneloft."
    "$uv" pip install --python "$python" --constraints pins.txt --excludes excludes.txt \
        --requirements present.txt --reinstall-package tuneloft "$@" ||
        fail "Tuneloft could not be installed. uv's message is above. Running this again continues from here."
    # Without bytecode, every job would start by compiling torch's and Unsloth's sources.
    { say 'unset PYTHONDONTWRITEBYTECODE' && settings; } >"$environment/settings.sh"
}

launcher_is_ours() { grep -qsxF "$LAUNCHER_MARK" "$launcher"; }

write_launcher() {
    mkdir -p "${launcher%/*}"
    printf '%s\n' '#!/bin/sh' "$LAUNCHER_MARK" ". $(quoted "$environment/settings.sh")" \
        "exec $(quoted "$environment/bin/tuneloft") \"\$@\"" >"$launcher"
    chmod +x "$launcher"
    [ "$(command -v tuneloft)" = "$launcher" ] ||
        say "To start it by name, add this line to your shell's profile: export PATH=\"\$HOME/.local/bin:\$PATH\""
}

# An image is built, or a login node runs, with the host's driver in sight but no card to open.
is_for_another_machine() {
    [ -n "$own_index" ] && [ "$device" != cpu ] || return 1
    for node in nvidiactl dxg kfd; do [ ! -e "$SYSROOT/dev/$node" ] || return 1; done
}

install() {
    choose_source
    choose_torch
    if [ -n "$develop" ]; then environment=$source/.venv; else environment=$app/environment; fi
    say "Source:    $source" && say "Trains on: $hardware" && say "torch:     $index" && say "Goes into: $environment"
    choose_extras
    [ -z "$extras" ] || say "Extras:    $extras"
    has "${CC:-gcc}" || has clang || warn "There is no C compiler, which Triton needs to train on a GPU. Install one:
sudo apt install gcc (Debian, Ubuntu) or sudo dnf install gcc (Fedora)."
    [ -z "$dry_run" ] || { settings | sed 's/^/Setting:   /' && return; }
    [ -n "$develop" ] || [ ! -e "$launcher" ] || launcher_is_ours ||
        refuse "$launcher was put there by something else. Remove it, and run this again."
    [ -n "$develop" ] || refuse_while_running
    settle_index
    start=$PWD work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT && trap 'exit 130' INT TERM
    # Away from any project whose uv settings would apply. uv also splits the paths of lists at spaces.
    cd "$work"
    find_uv
    adopt_pip_index
    find_python
    if [ -n "$develop" ]; then
        cp "$source/constraints.txt" .
        install_packages --editable "${source}[dev${extras:+,$extras}]"
        return
    fi
    fetch_package
    install_packages "${extras:+tuneloft[$extras] @ }$package"
    # Leaves bytecode for a quick first start. Compiling every package would take a minute.
    "$python" -I -c 'import tuneloft.server.app' || fail "The installed studio does not load."
    write_launcher
    cd "$start" && rm -rf "$work"
    say "Checking the installation."
    if is_for_another_machine; then
        say "Its card is not here, so this checks the CPU alone. Run \`tuneloft doctor\` where the card is."
        set -- UNSLOTH_FORCE_CPU=1
    fi
    env "$@" "$launcher" doctor || fail "Tuneloft is installed, but cannot train yet. Fix what is named above, then run $launcher."
    say "Tuneloft is installed. Start it with $launcher."
    [ -z "$launch" ] || exec "$launcher"
}

uninstall() {
    [ -z "$dry_run" ] || { say "Would remove $launcher and $app." && return; }
    refuse_while_running
    ! launcher_is_ours || rm "$launcher"
    rm -rf "$app/environment" "$app/python" "$app/uv"
    rmdir "$app" 2>/dev/null || true
    say "Tuneloft is removed. Your datasets, runs and models stay in ${TUNELOFT_HOME:-$data/tuneloft}."
}

main() {
    read_options "$@"
    check_system
    data=${XDG_DATA_HOME:-$HOME/.local/share}
    app=$data/tuneloft-program launcher=$HOME/.local/bin/tuneloft
    "$action"
}

# The braces make a last line that was cut short a syntax error.
{ main "$@"; }
