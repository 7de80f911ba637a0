use burnring_core::{ErrorKind, ReduceOp};
use burnring_testkit::on_threads;

#[test]
fn only_members_make_a_subgroup_and_a_mean_divides_by_their_number() {
    on_threads(5, |group| {
        for ranks in [[4, 0, 2], [4, 0, 2], [1, 2, 3]] {
            if ranks.contains(&group.rank()) {
                let three = group.subgroup(&ranks).unwrap();
                assert_eq!((three.job_ranks(), ranks[three.rank()]), (&ranks[..], group.rank()));
                assert_eq!(
                    three.all_reduce(vec![group.rank() as f32], ReduceOp::Mean).unwrap(),
                    [2.0]
                );
                assert_eq!(three.subgroup(&[three.rank()]).unwrap().job_ranks(), [group.rank()]);
            }
        }
        assert_eq!((group.local_rank(), group.local_world_size()), (group.rank(), 5));
    });
}

#[test]
fn a_list_that_makes_no_subgroup_is_refused() {
    on_threads(3, |group| {
        let (rank, other) = (group.rank(), (group.rank() + 1) % 3);
        for ranks in [&[][..], &[other], &[rank, rank], &[rank, 3]] {
            assert_eq!(
                group.subgroup(ranks).unwrap_err().kind(),
                ErrorKind::InvalidCall,
                "{ranks:?}"
            );
        }
    });
}

#[test]
fn members_that_list_the_ranks_in_different_orders_are_told() {
    // Six ranks take two rounds, whose partners must not depend on the order.
    for size in [3, 6] {
        on_threads(size, |group| {
            let lists = [Vec::from_iter(0..size), Vec::from_iter((0..size).rev())];
            let error = group.subgroup(&lists[usize::from(group.rank() == size - 1)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            assert!(
                lists.iter().all(|it| error.to_string().contains(&format!("{it:?}"))),
                "{error}"
            );
            group.barrier().unwrap();
        });
    }
}

#[test]
fn a_rank_with_no_colour_gets_no_group() {
    let groups = on_threads(4, |group| {
        let colour = [Some(7), None, Some(7), Some(0)][group.rank()];
        group.split(colour, 0).unwrap().map(|part| part.job_ranks().to_vec())
    });
    assert_eq!(groups, [Some(vec![0, 2]), None, Some(vec![0, 2]), Some(vec![3])]);
}

#[test]
fn a_mesh_has_a_group_along_each_axis() {
    let lines = on_threads(6, |group| {
        assert!(
            group
                .mesh(&[("data", 4), ("tensor", 2)])
                .unwrap_err()
                .to_string()
                .contains("multiply to")
        );
        assert!(
            group.mesh(&[("data", 3), ("data", 2)]).unwrap_err().to_string().contains("two axes")
        );
        let mesh = group.mesh(&[("data", 2), ("stage", 1), ("tensor", 3)]).unwrap();
        assert!(mesh.group("expert").is_err());
        let along = |axis| mesh.group(axis).unwrap().all_gather_object(&group.rank()).unwrap();
        ["data", "stage", "tensor"].map(along)
    });
    assert_eq!(lines[4], [vec![1, 4], vec![4], vec![3, 4, 5]]);
    assert_eq!(lines[2], [vec![2, 5], vec![2], vec![0, 1, 2]]);
}

#[test]
fn each_group_has_a_store_of_its_own() {
    on_threads(3, |group| {
        let reversed = group.subgroup(&[2, 1, 0]).unwrap();
        for group in [&group, &reversed] {
            if group.rank() == 0 {
                group.store().set("leader", group.job_ranks()[0].to_string()).unwrap();
            }
        }
        assert_eq!(group.store().get("leader").unwrap(), b"0");
        assert_eq!(reversed.store().get_from(0, "leader").unwrap(), b"2");
    });
}

#[test]
fn a_subgroup_that_cannot_form_names_the_lost_rank_as_its_parent_numbers_it() {
    on_threads(3, |group| {
        if group.rank() == 0 {
            let error = group.subgroup(&[2, 0]).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]), "{error}");
        }
    });
}

#[test]
fn a_store_names_a_lost_writer_as_its_own_group_numbers_it() {
    on_threads(3, |group| {
        let reversed = group.subgroup(&[2, 1, 0]).unwrap();
        if group.rank() == 0 {
            let error = reversed.store().get_from(0, "never set").unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[0][..]), "{error}");
            assert!(error.to_string().contains("rank 0 (rank 2 of the job)"), "{error}");
        }
    });
}
