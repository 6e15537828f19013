---
- name: Take the firewall down
  when: mpi_node.survey.has_firewall
  block:
    - name: Stop loading the rules at boot
      ansible.builtin.systemd_service:
        name: clusterproof-firewall
        state: stopped
        enabled: false

    - name: Unload the rules
      ansible.builtin.command:
        argv: [nft, "add table inet clusterproof; delete table inet clusterproof"]
        removes: /etc/clusterproof/firewall.nft  # so that check mode shows it
      changed_when: true

    - name: Remove the firewall's files
      ansible.builtin.file:
        path: "{{ item }}"
        state: absent
      loop:
        - /etc/systemd/system/clusterproof-firewall.service
        - /etc/clusterproof/load-firewall
        - /etc/clusterproof/firewall.nft
