---
- name: Claim {{ mpi_prefix }}
  ansible.builtin.file:
    path: "{{ mpi_runtime_state }}"
    state: directory
    mode: "0755"

- name: Would remove {{ mpi_runtime_leaving | join(', ') }}
  ansible.builtin.debug:
    msg: "{{ mpi_runtime_found.unwanted }}"
  changed_when: true
  when: ansible_check_mode and mpi_runtime_found.unwanted | length > 0

- name: Would install {{ mpi_runtime_requirements | join(', ') }}
  ansible.builtin.debug:
    msg: "{{ mpi_runtime_found }}"
  changed_when: true
  when: ansible_check_mode

- name: Install the packages
  when: not ansible_check_mode
  environment: "{{ mpi_runtime_pip_environment }}"
  block:
    - name: Copy the wheelhouse
      ansible.builtin.copy:
        src: "{{ [inventory_dir, mpi_runtime_wheelhouse | expanduser] | path_join }}/"
        dest: "{{ mpi_runtime_state }}/wheels"
        mode: "0644"
      when: mpi_runtime_wheelhouse | length > 0

    - name: Create the environment
      ansible.builtin.command:
        argv: "{{ mpi_runtime_writing + ['python3', '-m', 'venv', mpi_prefix] }}"
      changed_when: true
      when: not mpi_runtime_found.usable

    - name: Start the site's own mpiexec
      ansible.builtin.command:
        argv: ["{{ mpi_runtime_mpi_prefix }}/bin/mpiexec", --version]
      environment:
        LD_LIBRARY_PATH: "{{ mpi_runtime_mpi_prefix }}/lib"
      changed_when: false
      when: mpi_runtime_mpi_prefix is truthy and mpi_runtime_found.unwanted | length > 0

    - name: Download the new packages
      ansible.builtin.command:
        argv: "{{ mpi_runtime_pip + ['download', '--dest', mpi_runtime_incoming, '--'] + mpi_runtime_downloads }}"
        stdin: "{{ mpi_runtime_pinned_pip }}"
      changed_when: true
      when: mpi_runtime_downloads_first

    - name: Remove what they replace, now that they are at hand
      when: mpi_runtime_found.unwanted | length > 0
      block:
        # Ansible's pip module needs a package that a bare host lacks.
        - name: Remove {{ mpi_runtime_leaving | join(', ') }}
          ansible.builtin.command:
            argv: "{{ mpi_runtime_python + ['-m', 'pip', 'uninstall', '--yes'] + mpi_runtime_found.unwanted }}"
          changed_when: true

        - name: Remove the Fortran that went with MPICH
          ansible.builtin.file:
            path: "{{ mpi_prefix }}/bin/{{ item }}"
            state: absent
          loop: [mpifort, mpif90, mpif77]
          when: "'mpich' in mpi_runtime_found.unwanted"

    - name: Unpack the wheels
      ansible.builtin.command:
        argv: "{{ mpi_runtime_writing + ['sh', '-s', mpi_prefix, mpi_runtime_incoming, mpi_runtime_uv] }}"
        stdin: "{{ lookup('ansible.builtin.file', 'unpack-wheels') }}"
      changed_when: true
      when: mpi_runtime_uses_uv

    - name: Install PyTorch without CUDA
      ansible.builtin.command:
        argv: "{{ mpi_runtime_writing + ['sh', '-s', mpi_prefix, mpi_runtime_torch_package, mpi_runtime_uv] }}"
        stdin: "{{ lookup('ansible.builtin.file', 'fetch-torch') }}"
      changed_when: true
      when: mpi_runtime_uv_fetches_torch

    - name: Reinstall {{ mpi_runtime_found.damaged | join(', ') }}
      ansible.builtin.command:
        argv: "{{ mpi_runtime_install + ['--ignore-installed', '--no-deps', '--'] + mpi_runtime_found.damaged }}"
        stdin: "{{ mpi_runtime_pinned_pip }}"
      changed_when: true
      when: mpi_runtime_found.damaged | length > 0

    - name: Install {{ mpi_runtime_requirements | join(', ') }}
      ansible.builtin.command:
        argv: "{{ mpi_runtime_install + ['--'] + mpi_runtime_requirements }}"
        stdin: "{{ mpi_runtime_pinned_pip }}"
      changed_when: true

    - name: Clear the downloads
      ansible.builtin.file:
        path: "{{ item }}"
        state: absent
      loop: ["{{ mpi_runtime_incoming }}", "{{ mpi_runtime_state }}/uv"]

    # The MPI user cannot write bytecode here, and compiling only what is imported takes a fraction of pip's time.
    - name: Import the packages once
      ansible.builtin.command:
        argv: "{{ mpi_runtime_python + ['-c', mpi_runtime_imports] }}"
      vars:
        mpi_runtime_imports: import mpi4py, numpy.random, {{ item }}
      loop: >-
        {{ (['tensorflow'] if mpi_runtime_tensorflow | bool else []) + (['torch'] if mpi_runtime_torch | bool else [])
           or ['numpy'] }}
      changed_when: true

    - name: Record what is installed
      ansible.builtin.copy:
        content: "{{ mpi_runtime_wanted | to_json }}\n"
        dest: "{{ mpi_runtime_state }}/installed.json"
        mode: "0644"
