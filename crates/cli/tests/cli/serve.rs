//! `burnring serve`, with this test program as a client that uses nothing but Burn.

use crate::support::{assert_refused, burnring};

#[cfg(not(feature = "serve"))]
#[test]
fn without_the_feature_it_says_how_to_install_it() {
    assert_refused(&mut burnring("serve -n 2"), "cargo install --path crates/cli --features serve");
}

#[test]
fn bad_flags_are_refused() {
    assert_refused(&mut burnring("serve --listen 127.0.0.1"), "give a port or HOST:PORT");
    assert_refused(&mut burnring("serve --devices cpu,tpu"), "invalid value 'tpu'");
    assert_refused(&mut burnring("serve --no-token --token-file token"), "cannot be used with");
}

#[cfg(feature = "serve")]
mod with_burn {
    use burn::prelude::*;
    use burn::remote::{ConnectError, RemoteHost};
    use burn::tensor::distributed::{ReduceOperation, all_reduce};
    use rustix::process::{Pid, Signal, kill_process};

    use super::*;
    use crate::support::{BURNRING, Running, finish, script};

    fn host(lines: &[String]) -> RemoteHost {
        RemoteHost::websocket(lines.last().unwrap().strip_prefix("serving on ").unwrap())
    }

    #[test]
    fn alone_it_prints_a_token_and_stops_for_a_signal() {
        let server = Running::start(&mut burnring("serve --listen 0 --devices cpu,CPU"));
        let lines = server.lines("stdout", 4);
        assert!(matches!(host(&lines).devices(), Err(ConnectError::Unauthorized)));

        let token = lines[2].strip_prefix("token: ").unwrap();
        let devices = host(&lines).with_credential(token).devices().unwrap().into_vec();
        let x = Tensor::<1>::from_floats([1.0, 2.0], &devices[0]);
        let squares = x.clone().to_device(&devices[1]).square();
        assert_eq!(squares.into_data(), TensorData::from([1.0_f32, 4.0]));

        server.signal(Signal::INT);
        assert_eq!(server.finish().success().stderr, "");
        assert!(x.try_into_data().is_err());
    }

    #[test]
    fn under_a_launcher_the_other_ranks_are_workers_and_one_may_die() {
        let line = "echo $$ > pid-$RANK; exec \"$0\" serve --listen 0 --token-file token";
        let server = Running::start(script("-n 3 --min-ranks 2 --no-prefix", line).arg(BURNRING));
        let lines = server.lines("stdout", 4);
        assert!(
            lines[2].starts_with("device 2: ") && lines[2].ends_with(" on rank 2"),
            "{lines:?}"
        );
        let token = server.lines("token", 1).concat();
        let devices = host(&lines).with_credential(token).devices().unwrap().into_vec();

        let sum = |(device, value)| {
            let part = Tensor::<1>::full([2], value, device);
            all_reduce(part, ReduceOperation::Sum, devices.clone()).resolve()
        };
        let sums: Vec<_> = std::iter::zip(&devices, [1.0, 10.0, 100.0]).map(sum).collect();
        devices.iter().for_each(|device| device.flush().unwrap());
        for sum in &sums {
            assert_eq!(sum.to_data(), TensorData::from([111.0_f32; 2]));
        }

        let pid = |rank| Pid::from_raw(server.lines(rank, 1)[0].parse().unwrap()).unwrap();
        kill_process(pid("pid-2"), Signal::KILL).unwrap();
        crate::support::wait_until("the loss is noticed", || devices[2].sync().is_err());
        let error = sums[2].clone().to_device(&devices[1]).try_into_data().unwrap_err();
        assert!(error.to_string().contains("rank 2 died"), "{error}");
        assert_eq!(sums[1].clone().to_device(&devices[0]).sum().into_scalar::<f32>(), 222.0);

        kill_process(pid("pid-0"), Signal::TERM).unwrap();
        server.finish().success();
    }

    #[test]
    fn it_starts_its_own_workers_and_takes_a_token_from_the_environment() {
        let mut command = burnring("serve -n 2 --listen 0");
        let server = Running::start(command.env("BURNRING_GATEWAY_TOKEN", " sesame\n"));
        let lines = server.lines("stdout", 3);
        let host = host(&lines).with_credential("sesame");
        let device = Device::remote_options(&host).device_index(1).init().unwrap();
        assert_eq!(Tensor::<1>::ones([3], &device).sum().into_scalar::<f32>(), 3.0);

        let port = lines[2].rsplit(':').next().unwrap();
        assert_refused(&mut burnring(&format!("serve --listen {port}")), "cannot listen on");
        let second = finish(&mut burnring(&format!("serve -n 2 --listen {port}")));
        assert!(
            second.code == Some(1) && second.stderr.contains("cannot listen on"),
            "{}",
            second.stderr
        );

        server.signal(Signal::TERM);
        assert!(!String::from_utf8(server.finish().stdout).unwrap().contains("sesame"));
    }
}
